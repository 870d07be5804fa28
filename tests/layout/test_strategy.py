import base64
import json

import jax
import pytest
from helpers import mesh_of, reference

import jaxlayout as jl
from jaxlayout.layout.strategy import MAX_BYTES

ITEM = {"dev_matrix": [2, 4], "tensor_map": [-1, 0], "tensor_shape": [4, 8], "opt_weight_shard_size": -1, "new": 1}


def text(**items):
    return json.dumps({"current_stage": 1, "parallel_layout_item": items}, indent=1)


def read(tmp_path, contents, **options):
    (tmp_path / "strategy.json").write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return jl.read_strategy(tmp_path / "strategy.json", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    found = read(tmp_path, text(w=dict(reversed(ITEM.items()))).replace("\n", "\r\n").encode(encoding))
    assert found == {"w": jl.TensorLayout((2, 4), (1, 0), (4, 8))}
    assert found.ranks == {"w": range(8, 16)}


def test_stages(tmp_path):
    contents = text(**{"0-w": ITEM, "2-w": ITEM, "2-v": ITEM})
    assert read(tmp_path, contents, stage=2).ranks == {"v": range(16, 24), "w": range(16, 24)}
    with pytest.raises(jl.LayoutError, match="w is in several pipeline stages"):
        read(tmp_path, contents)
    with pytest.raises(jl.LayoutError, match=r"Its stages are \[0, 2\]"):
        read(tmp_path, contents, stage=1)


def test_as_rules_names_match_whole_paths(tmp_path):
    rules = read(tmp_path, text(**{"a.w": ITEM, "ba.w": ITEM | {"opt_weight_shard_size": 0}}))
    params = {name: {"w": jax.ShapeDtypeStruct((4, 8), "float32")} for name in ("a", "ba")}
    found = jl.param_shardings(params, mesh_of(data=2, model=4), rules)
    assert [s.shard_shape((4, 8)) for s in jax.tree.leaves(found)] == [(2, 2), (4, 2)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "is empty"),
        (text(w=ITEM)[:-20], r"not valid JSON.*line \d+"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", 'no "parallel_layout_item"'),
        (b"\x08\x01\x12,\n", "protobuf.*JSON"),
        ('{"parallel_layout_item": {"w": 1, "w": 2}}', '"w" comes twice'),
        (text(w={"dev_matrix": [8]}), "w: tensor_map, tensor_shape missing"),
        (text(w=ITEM | {"param_split_shape": [1, 3]}), r"w: param_split_shape \[1, 3\] is uneven"),
        (text(w=ITEM | {"tensor_shape": [4, 7]}), "w: .*size 7"),
    ],
    ids=range(9),
)
def test_refusals(tmp_path, contents, message):
    with pytest.raises(jl.LayoutError, match=message):
        read(tmp_path, contents)


def test_the_size_limit(tmp_path):
    with open(tmp_path / "big.json", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(jl.LayoutError, match="over the limit of 64 MiB"):
        jl.read_strategy(tmp_path / "big.json")


def test_blocks_agree_with_mindspore(tmp_path):
    sample = reference("strategy_file.json")
    sample["merged_json"]["parallel_layout_item"] |= {f"1-{k}": v for k, v in sample["protobuf_only"].items()}
    for document in (*sample["stage_files"], sample["merged_json"]):
        found = read(tmp_path, json.dumps(document))
        for name, layout in found.items():
            want, blocks = sample["blocks"][name], [layout.block(rank) for rank in range(8)]
            assert list(found.ranks[name]) == want["ranks"]
            assert [[s.start for s in block] for block in blocks] == want["start"]
            assert [[s.stop for s in block] for block in blocks] == want["stop"]
    assert set(found) == set(sample["blocks"])
    with pytest.raises(jl.LayoutError, match="protobuf"):
        read(tmp_path, base64.b64decode(sample["merged_protobuf_base64"]))
