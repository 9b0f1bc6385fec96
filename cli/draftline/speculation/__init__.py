"""The loop: propose, score, accept, commit. It sees models only through `model.Model`."""
