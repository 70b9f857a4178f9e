"""Convert tekken.json, Mistral's own tokenizer file, to the contents of a tokenizer.json."""

import json
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from tokenizers.processors import TemplateProcessing

from halolib.errors import HaloError
from halolib.text import files

# The file does not say which token has which role. These are the same in every version.
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def convert_tekken(path: Path) -> dict[str, Any]:
    """The tokenizer in tokenizer.json's form. Like Mistral's own, it starts a prompt with BOS."""
    from transformers.integrations.mistral import MistralConverter

    values = files.read_json(path)
    with NamedTemporaryFile("w", prefix="halolib-tekken-") as clean_copy:
        clean_copy.write(json.dumps(values))
        clean_copy.flush()
        try:
            tokenizer = MistralConverter(clean_copy.name).converted()
        except ImportError as error:
            raise HaloError(
                f"{path}: lists no special_tokens, and only mistral-common knows those of such a "
                "file; run `pip install -U mistral-common`, or add the model's tokenizer.json"
            ) from error
        except Exception as error:  # the converter checks nothing, so a bad file raises anything
            raise HaloError(
                f"{path}: cannot be converted ({type(error).__name__}: {error}); "
                "copy or download it again"
            ) from error
    bos = NAMED_TOKENS["bos_token"]
    if (bos_id := tokenizer.token_to_id(bos)) is None:
        raise HaloError(f"{path}: special_tokens lacks {bos}; copy or download it again")
    tokenizer.post_processor = TemplateProcessing(f"{bos} $A", special_tokens=[(bos, bos_id)])
    return json.loads(tokenizer.to_str())
