"""Whole models for other libraries. Each module needs the extra of the same name.

    huggingface     Models, tokenizers and adapters of transformers and PEFT.
    lightning       A checkpoint plugin for Lightning's trainer.
    vllm            A model loader for vLLM, and live weight updates.

The integrations read and write checkpoints through aiotensor's public calls only, and reach each
library through its supported hooks. Importing one does not import its library, except for
`lightning`, whose plugin has to inherit from Lightning's class.
"""
