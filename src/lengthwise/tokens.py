"""What models and data agree on."""

IGNORE = -100  # a target that counts for nothing, as in torch and transformers
