from transformers import AutoModelForCausalLM, AutoTokenizer

for model in ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM-135M", "EleutherAI/pythia-14m"):
    AutoTokenizer.from_pretrained(model)
    AutoModelForCausalLM.from_pretrained(model)
