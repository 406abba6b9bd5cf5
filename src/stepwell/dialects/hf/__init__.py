"""The trainers that are built on the `TrainingArguments` of transformers."""
