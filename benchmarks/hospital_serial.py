"""The hospital recipe with serial LoRA, the paper's baseline, for the ablation."""

from pathlib import Path

from attrs import evolve

from halolib import load_recipe

hospital = load_recipe(Path(__file__).parent.parent / "recipes" / "hospital.py")
recipe = evolve(hospital, lora_strategy="serial")
