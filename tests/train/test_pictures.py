"""Training on pictures: what the model sees, `sft`, the hand-over to `grpo`, and the screens preset."""

import io
import json

import numpy as np
import pytest
import transformers
from datasets import Dataset, Features, Value
from datasets import Image as ImageColumn
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from runlore import RunloreError
from runlore.train import picture_chats
from runlore.train.pictures import inputs_of, load_processor
from runlore.train.rl import drawn_screens
from runlore.train.rl.screens import fitted, parse_screen
from runlore.train.settings.kinds import Screens

from training import POLICY, RECIPE, evaluate, held_out, said, train, write_rows

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'MARK' }}{% endfor %}</s>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt else '' }}"
)
SHORT = {"recipe.max_steps": 2, "recipe.max_length": 512, "recipe.warmup_steps": 0}


@pytest.fixture(scope="module")
def smol(tmp_path_factory, base_model):
    """SmolVLM's architecture and processor, in small."""
    folder = tmp_path_factory.mktemp("smol")
    tokens = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model, extra_special_tokens=tokens)
    config = transformers.Idefics3Config(
        vision_config={**SIZES, "image_size": 32, "patch_size": 8},
        text_config={**SIZES, "model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    side = {"longest_edge": 32}
    images = transformers.Idefics3ImageProcessorPil(do_image_splitting=False, size=side, max_image_size=side)
    template = TEMPLATE.replace("MARK", "<image>")
    transformers.Idefics3Processor(images, tokenizer, 4, template).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, base_model):
    """Qwen2.5-VL's, with its files as they are published."""
    folder = tmp_path_factory.mktemp("qwen")
    tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(base_model, extra_special_tokens=tokens)
    tokenizer.chat_template = TEMPLATE.replace("MARK", "".join(tokens[:3]))
    tokenizer.save_pretrained(folder)
    start, image, end, video = tokenizer.convert_tokens_to_ids(tokens)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        vision_config={"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 16},
        text_config={**SIZES, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "rope_parameters": rope}
        | {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id},
        vision_start_token_id=start, image_token_id=image, vision_end_token_id=end, video_token_id=video,
    )  # fmt: skip
    transformers.Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 200_704}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(images | {"processor_class": "Qwen2_5_VLProcessor"})
    )
    return folder


@pytest.fixture(scope="module")
def shots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shots")
    for shade in range(20):
        Image.new("RGB", (90, 60), (12 * shade, 0, 0)).save(folder / f"{shade}.png")
    rows = [{"img_filename": f"{n}.png", "instruction": "go", "bbox": [60, 40, 20, 10]} for n in range(20)]
    return write_rows(folder / "shots.jsonl", rows)


def from_patches(made):
    """Qwen-VL's come in blocks of two by two."""
    _, rows, columns = made["image_grid_thw"][0].tolist()
    patches = made["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[..., 0, :, :]
    return patches.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * 14, columns * 14).numpy()


def from_tiles(made):
    """SmolVLM's, four along the longer side and then the whole; or the whole alone."""
    tiles = made["pixel_values"][0].numpy()
    if len(tiles) == 1:
        return tiles[0]
    return np.block([list(row) for row in tiles[:-1].reshape(-1, 4, *tiles.shape[1:])])


def smolvlms(splits):
    return {
        "do_image_splitting": splits,
        "size": {"longest_edge": 2048},
        "max_image_size": {"longest_edge": 512},
    }


@pytest.mark.parametrize("coordinates", ["pixels", "thousandths"])
@pytest.mark.parametrize(
    ("model", "options", "rebuilt"),
    [("qwen", {}, from_patches), ("smol", smolvlms(True), from_tiles), ("smol", smolvlms(False), from_tiles)],
)
def test_a_box_drawn_on_what_the_model_sees_lies_on_its_widget(request, model, options, rebuilt, coordinates):
    processor = load_processor(str(request.getfixturevalue(model)), options)
    settings = Screens(train="x", coordinates=coordinates)
    for size, box in (((1920, 1080), [1700, 900, 1850, 1000]), ((1300, 420), [40, 30, 200, 90])):
        picture = Image.new("RGB", size)
        ImageDraw.Draw(picture).rectangle(box, "red")
        row = {"image": picture, "instruction": "go", "action": "click", "box": box}
        example = fitted(parse_screen(row, "", settings), processor, settings)
        text = str(processor.image_token)
        is_red = rebuilt(inputs_of(processor, [text], [[example["image"]]], "left"))[0] > 0
        height, width = is_red.shape
        sides = (width, height) if coordinates == "pixels" else (1000, 1000)
        assert f"to {sides[0]}, {sides[1]}." in example["prompt"][0]["content"]
        drawn = np.array(box) / (example["scale"] * 2) / (sides * 2) * ((width, height) * 2)
        down, across = is_red.nonzero()
        assert drawn == pytest.approx([across.min(), down.min(), across.max(), down.max()], abs=3)


@pytest.mark.parametrize("model", ["smol", "qwen"])
def test_only_the_answers_are_labelled_wherever_the_pictures_stand(request, model):
    processor, picture = load_processor(str(request.getfixturevalue(model)), {}), Image.new("RGB", (60, 60))
    turns = [("human", "<image>Line 1"), ("gpt", "make 2"), ("human", "and <image> says"), ("gpt", "make 4")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "images": [picture] * 2}
    tokens = picture_chats.tokenize(picture_chats.parse_picture_chat(row, 99), processor)
    batch = picture_chats.Batches(processor)([tokens])
    assert processor.decode(batch["input_ids"][batch["labels"] != -100]) == "make 2</s>make 4</s>"
    assert batch["input_ids"][0, : tokens["whole"]].eq(processor.image_token_id).sum() == 8


def test_sft_learns_from_an_image_column(tmp_path, smol, base_model):
    def cell(shade):
        Image.new("RGB", (40, 40), (shade, 0, 0)).save(saved := io.BytesIO(), "PNG")
        return {"bytes": saved.getvalue(), "path": None}

    rows = [{"image": cell(n), "prompt": "Shade?", "completion": str(n // 128)} for n in range(0, 250, 10)]
    columns = Features(image=ImageColumn(), prompt=Value("string"), completion=Value("string"))
    Dataset.from_list(rows, columns).to_parquet(data := tmp_path / "rows.parquet")
    train("sft", tmp_path / "out", "--model", smol, "--data", data, settings=RECIPE | SHORT)
    before, after = (load_file(folder / "model.safetensors") for folder in (smol, tmp_path / "out"))
    (patches,) = (name for name in before if name.endswith("patch_embedding.weight"))
    assert not before[patches].equal(after[patches])
    assert evaluate(tmp_path / "out")["value"] == pytest.approx(held_out(tmp_path / "out")["after"], rel=1e-4)
    blind = train("sft", tmp_path / "no", "--model", base_model, "--data", data, "--check", settings=RECIPE)
    assert "The pictures of 25 rows are left out" in said(blind)


@pytest.mark.parametrize(
    ("model", "lora"), [("smol", {}), ("qwen", {"model.lora.r": 2, "model.lora.target_modules": ".*_proj"})]
)
def test_sft_hands_over_to_grpo(request, tmp_path, shots, model, lora):
    first, second = tmp_path / "sft", tmp_path / "grpo"
    train(
        "sft",
        first,
        "--model",
        request.getfixturevalue(model),
        "--data",
        shots,
        settings=RECIPE | SHORT | lora,
    )
    settings = POLICY | SHORT | lora | {"recipe.per_device_train_batch_size": 8, "recipe.trial_groups": 2}
    refusal = said(train("grpo", second, "--model", first, "--data", shots, settings=settings, status=2))
    assert "GRPO would learn nothing" in refusal and "One answer: " in refusal and not list(second.glob("*"))
    (tmp_path / "pay.py").write_text(
        "def long(completions, **_): return [len(c[0]['content']) for c in completions]"
    )
    settings["reward.functions"] = f"{tmp_path}/pay.py:long"
    train("grpo", second, "--model", first, "--data", shots, settings=settings)
    file = "adapter_model.safetensors" if lora else "model.safetensors"
    before, after = (load_file(folder / file) for folder in (first, second))
    moves = [float((after[name] - before[name]).abs().max()) for name in before]
    # Two steps at a rate of 0.01 lead no further from where sft ended.
    assert before.keys() == after.keys() and 0 < max(moves) < 0.03
    assert "if you trust it" in evaluate(second, status=2)
    assert evaluate(second, "--config", second / "runlore.yaml")["count"] == 2


def test_pictures_need_a_model_that_sees(tmp_path, base_model, shots):
    result = train("sft", tmp_path, "--model", base_model, "--data", shots, settings=RECIPE, status=2)
    assert "reads text alone" in said(result)


def test_the_screens_preset_and_its_held_out_screens(tmp_path, monkeypatch):
    monkeypatch.setattr(drawn_screens, "_SCREENS", 200)
    settings = {"recipe.warm_start_steps": 60, "recipe.warm_start_learning_rate": 0.01, "recipe.max_steps": 2}
    settings |= {"recipe.per_device_train_batch_size": 16, "model.hidden_size": 32, "trainer.use_cpu": True}
    train("grpo", tmp_path, "--preset", "screens", settings=settings)
    own, published = (
        evaluate(tmp_path),
        evaluate(tmp_path, "--data", tmp_path / "heldout" / "screenspot.json"),
    )
    assert own | {"contact_sheet": ""} == published | {"contact_sheet": ""}
    assert (own["metric"], own["count"], own["format_accuracy"]["value"]) == ("click_accuracy", 20, 1)
    assert own["interval"][0] <= own["value"] < own["interval"][1]
    for group, names in (("by_platform", ["desktop", "mobile"]), ("by_type", ["icon", "text"])):
        assert list(own[group]) == names and sum(part["count"] for part in own[group].values()) == 20
    assert Image.open(own["contact_sheet"]).width > 1000
    assert evaluate(tmp_path / "warm-start", "--rows", 5)["count"] == 5


def test_a_misspelt_image_option_and_a_picture_column_that_is_not_read(tmp_path, smol, chats):
    with pytest.raises(RunloreError, match="do_image_splitting"):
        load_processor(str(smol), {"do_image_spliting": False})
    result = train("sft", tmp_path, "--model", smol, "--data", chats, settings=RECIPE, status=2)
    assert "no row has a picture" in said(result)
