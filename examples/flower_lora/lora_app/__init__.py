"""A Flower app that sends only a LoRA. The lines marked `# cia` are all that recording adds.

    python examples/flower/federate.py OUT examples/flower_lora
    cd examples/flower_lora
    cia audit OUT/run --model lora_app.task:model --client-column client \\
        --members lora_app.task:training_data --non-members lora_app.task:test_data \\
        --set training.optimiser=adam
"""
