"""The JSON documents that commands print. Their keys are a contract. None imports torch."""
