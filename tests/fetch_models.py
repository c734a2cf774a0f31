from huggingface_hub import snapshot_download

for model in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM-135M", "EleutherAI/pythia-14m"):
    snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
