"""Reading, generating, storing and mining traces."""
