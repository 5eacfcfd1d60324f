# GPRM-4B. base.yaml says which settings are published and which are ours.
extends: base
model: Qwen/Qwen3-4B-Instruct-2507
