"""A new vision-language model for the screens preset: a SigLIP of one layer before a small Llama."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from runlore.train.conversations import PICTURE_MARK
from runlore.train.language_models import new_config
from runlore.train.rl.drawn_screens import SIDE
from runlore.train.rl.screens import FORMAT, answer, range_line
from runlore.train.settings.schema import LanguageModel

_PATCH = 14
_INITIAL_SCALE = 0.08
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{{ eos_token if message.role == 'assistant' else '<turn>' }}{% endfor %}"
)


def new_processor(requests: set[str]) -> Any:
    """Each number, request and fixed phrase is one token, which keeps rows short. Other text is bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    phrases = [f"{range_line((SIDE, SIDE))}\n", f"\n{FORMAT}"]
    phrases += [part for request in sorted(requests) for part in answer("click", (0, 0), request).split("0")]
    backend.add_tokens([*dict.fromkeys(phrases), *sorted(requests), *map(str, range(10, SIDE + 1))])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="</s>",
        extra_special_tokens={"image_token": PICTURE_MARK, "turn_token": "<turn>"},
    )
    images = transformers.SiglipImageProcessorPil(size={"height": SIDE, "width": SIDE})
    return transformers.LlavaProcessor(images, tokenizer, _PATCH, "full", _TEMPLATE)


def new_model(settings: LanguageModel, processor: Any, length: int) -> Any:
    vision = transformers.SiglipVisionConfig(
        hidden_size=settings.hidden_size,
        intermediate_size=3 * settings.hidden_size,
        num_hidden_layers=1,
        num_attention_heads=settings.num_attention_heads,
        image_size=SIDE,
        patch_size=_PATCH,
        vision_use_head=False,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=new_config(settings, processor.tokenizer, length, masked=False),
        image_token_index=processor.image_token_id,
        image_seq_length=(SIDE // _PATCH) ** 2,
        vision_feature_select_strategy="full",
        vision_feature_layer=-1,
    )
    config.initializer_range = config.text_config.initializer_range = _INITIAL_SCALE
    model = transformers.LlavaForConditionalGeneration(config)
    # Near places and near numbers start alike, as in a pretrained model. Else it long learns nothing.
    places = model.model.vision_tower.embeddings.position_embedding.weight
    middles = (torch.arange(SIDE // _PATCH) + 0.5) * _PATCH
    waves = _waves(middles, settings.hidden_size // 2)
    numbers = processor.tokenizer.convert_tokens_to_ids(list(map(str, range(SIDE + 1))))
    with torch.no_grad():
        places.copy_(torch.cat([waves.repeat(len(waves), 1), waves.repeat_interleave(len(waves), 0)], dim=1))
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[numbers] = _INITIAL_SCALE * _waves(torch.arange(SIDE + 1), settings.hidden_size)
    return model


def _waves(pixels: Any, width: int) -> Any:
    """Sines and cosines with periods from four screens down to a quarter of one."""
    angles = pixels[:, None] * 2 * torch.pi / SIDE * torch.logspace(-2, 2, width // 2, base=2)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
