"""What keeps a row from reaching another, under `torch.func.vmap` or through the model."""
