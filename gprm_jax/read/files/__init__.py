"""Reading rows from files, folders and the Hugging Face hub, whatever their fields are."""
