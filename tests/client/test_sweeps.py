"""Sweeps, pilots and pruning, and the manifests that are folders, URLs or public lists."""

import json

import pytest

from reelq.client import Client, Manifest
from reelq.spec.errors import InvalidRequest
from support.batches import serving
from support.receiver import reply
from support.samples import image

on_sqlite = pytest.mark.parametrize("database", ["sqlite"])
COLORS, WAYS = ["red", "green", "blue", "yellow"], ["left", "right", "up", "down"]


def clips(source, **options):
    """Each clip as it is sent, by its id."""
    with Manifest(source, **options) as manifest:
        manifest.check()
        return {clip.pop("id"): clip for clip in manifest.table.rows.clips()}


def prompts(source, **options):
    return [clip["prompt"] for clip in clips(source, **options).values()]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_every_combination_is_a_row_whose_id_and_seed_outlast_new_values():
    table = [
        {"id": "a", "prompt": "A {color} ball goes {way} {other} {{x}", "scene": "lab"},
        {"prompt": "A {color} cube"},
        {"id": "c", "prompt": "A van"},
    ]
    first = clips(table, vary={"way": ["up", "{color}"], "color": ["red"]})
    assert [clip["prompt"] for clip in first.values()] == [
        "A red ball goes up {other} {{x}",
        "A red ball goes {color} {other} {{x}",
        "A red cube",
        "A van",
    ]
    assert first["a/color=red/way=up"]["metadata"] == {"scene": "lab", "color": "red", "way": "up"}
    assert first["c"] == clips(table)["c"]
    more = clips(table, vary={"color": ["blue", "red", "x" * 300], "way": ["{color}", "up"]})
    assert len(more) == 10 and all(more[name] == clip for name, clip in first.items())
    assert len({clip["seed"] for clip in more.values()}) == 10


def test_a_structured_prompt_is_filled_and_stays_json():
    structure, sign = {"subjects": [{"text": "It says {sign}", "n": 1}]}, 'a "b" \\'
    table = [structure, {"prompt": structure}, {"prompt": json.dumps(structure)}]
    *objects, text = prompts(table, vary={"sign": [sign]})
    assert (
        objects
        == [json.loads(text)] * 2
        == [{"subjects": [{"text": f"It says {sign}", "n": 1}]}] * 2
    )


def test_a_sweep_that_cannot_be_meant_is_refused():
    with pytest.raises(InvalidRequest, match=r"no prompt has \{colour\}"):
        clips([{"prompt": "A {color} ball"}], vary={"colour": COLORS})
    with pytest.raises(InvalidRequest, match="gives this column too"):
        clips([{"prompt": "A {color} ball", "color": "red"}], vary={"color": COLORS})
    with pytest.raises(InvalidRequest, match="makes 1,000,000,000 rows"):
        clips([{"prompt": "{a} {b} {c}"}], vary=dict.fromkeys("abc", range(1000)))


def test_a_pilot_spreads_over_the_file_and_its_values_and_grows():
    table, vary = [{"prompt": "A {color} ball goes {way}"}], {"color": COLORS, "way": WAYS}
    everything, pilot = clips(table, vary=vary), clips(table, vary=vary, sample=4)
    for column, values in vary.items():
        assert {clip["metadata"][column] for clip in pilot.values()} == set(values)
    assert all(everything[name] == clip for name, clip in pilot.items())
    assert pilot.keys() < clips(table, vary=vary, sample=6).keys()
    assert clips(table, vary=vary, sample=99) == everything
    plain = [{"id": n, "prompt": "A ball"} for n in range(100)]
    assert {int(name) // 25 for name in clips(plain, sample=5)} == {0, 1, 2, 3}


@on_sqlite
def test_the_full_run_keeps_the_pilot_and_pruning_can_be_undone(reelq, bench, write):
    def submit(*flags, status=0):
        return reelq("submit", "a.csv", "--name", "b", *flags, status=status)

    write("a.csv", "id,prompt\na,A {color} ball goes {way}\n")
    assert "{color} stays in the prompts" in submit("--dry-run").err
    vary = "--vary", "color=red,blue", "--vary", 'way=up,"down, slowly"'
    assert "4 added" in submit(*vary, "--sample", 2, "--num-outputs", 2).out
    bench.run(*["ok"] * 4)
    full = submit()
    assert "4 added, 0 changed, 4 unchanged" in full.out and "stays in the" not in full.err
    assert """--vary 'way=up,"down, slowly"'""" in full.out
    bench.run(*["ok"] * 4)
    before = [row.job_id for row in bench.rows()]
    assert "pruned" not in submit("--sample", 1, "--prune").out

    fewer = "--vary", "color=red", "--num-outputs", 1, "--prune"
    assert "6 row(s) would be pruned" in submit(*fewer, "--dry-run").out
    assert "skipped row would be pruned" in submit(*fewer, "--skip-invalid", status=1).err
    assert "6 row(s) are pruned" in submit(*fewer).out and bench.counts() == {"succeeded": 2}
    assert "6 row(s) are given back" in submit(*vary, "--num-outputs", 2).out
    assert [row.job_id for row in bench.rows()] == before


def test_a_folder_of_media_is_a_manifest(write, tmp_path):
    for name in "a.png", "b.JPG", "b.mp4", "notes.doc", "more/c.png":
        write(name, "x")
    write("a.txt", "A caption\n")
    found = clips(tmp_path, prompt="It moves")
    assert {name: clip["prompt"] for name, clip in found.items()} == {
        "a": "A caption",
        "b.JPG": "It moves",
        "b.mp4": "It moves",
    }
    assert found["a"]["sources"] == {"input": str(tmp_path / "a.png")}
    without = Manifest(tmp_path)
    assert "with --prompt" in next(without.problems())
    assert "subfolder more" in without.warnings[0] and "notes.doc" in without.warnings[1]


def test_a_folders_json_rows_gain_their_files_name_and_keep_their_ids(write, tmp_path):
    alone = clips(write("a.jsonl", '{"prompt": "A ball"}\n{"subjects": ["A cube"]}\n'))
    write("first.png", "x")
    named = {"metadata": {"source_file": "a.jsonl"}}
    assert clips(tmp_path) == {name: clip | named for name, clip in alone.items()}


def test_a_guess_can_be_overruled(write):
    vbench = write("a.json", json.dumps([{"prompt_en": "A cart", "prompt": "Ein Wagen"}]))
    [clip] = clips(vbench, prompt_column="Prompt EN").values()
    assert (clip["prompt"], clip["metadata"]) == ("A cart", {"prompt": "Ein Wagen"})
    table = write("a.csv", "Caption,size,id\n1969,large,1\n:-),small,1\nNone,,2\n")
    with pytest.raises(InvalidRequest, match="--prompt-column"):
        clips(table)
    options = {"prompt_column": "caption", "metadata_columns": ["Size", "id"]}
    assert all("--verbatim" in problem for problem in Manifest(table, **options).problems())
    assert prompts(table, **options, verbatim=True) == ["1969", ":-)", "None"]
    assert '"None" is taken' in Manifest(table, **options, verbatim=True).warnings[-1]
    assert prompts(write("a.txt", '# 1\n{"a\nnan'), verbatim=True) == ["# 1", '{"a', "nan"]
    assert prompts(write("b.csv", "input\na.txt\n"), prompt="It moves") == ["It moves"]


@pytest.mark.parametrize(
    "texts",
    [
        ['"OPEN" on a sign', '"Hello"', 'A 5" nail'],
        ['"An open quote', "A ball", 'A closing quote"'],
    ],
)
@pytest.mark.parametrize("more", ["", "\tArt"])
def test_a_tab_separated_file_may_be_written_without_quoting(write, texts, more):
    file = write("a.tsv", "".join(f"{text}{more}\n" for text in ["Prompt", *texts]))
    swallowed = not more and texts[1] == "A ball"  # With one column, that is a valid quoted cell.
    assert prompts(file) == (["\n".join(texts).strip('"')] if swallowed else texts)


def test_a_tab_separated_line_may_lack_its_last_cells(write):
    manifest = Manifest(
        write("a.tsv", "prompt\tnote\nA ball\nA cube\tkept\nA van\tone\ttoo many\n")
    )
    assert len(manifest) == 2 and "line 2" in manifest.warnings[0]
    assert next(manifest.problems()).startswith("line 4: has 3 cell(s)")


@on_sqlite
def test_the_server_fetches_urls_and_rows_remember_their_sources(queue, receiver, write, tmp_path):
    queue.join()
    receiver.answer = lambda got: reply(404) if "gone" in got.path else reply(body=image())
    urls = [f"{receiver.url}/{tail}" for tail in ("a.png?X-Amz-Signature=1", "get?n=2", "gone.png")]
    table = [{"prompt": "It moves", "input": url} for url in urls] + [{"prompt": "By default"}]
    with serving(queue) as url, Client(url) as client:
        manifest = Manifest(table, input=write("first.png", image()))
        assert client.batches.submit("b", manifest, skip_invalid=True).added == 3
        assert "answered 404" in next(manifest.problems())
        fetched = len(receiver.received)
        assert client.batches.compare("b", Manifest(table[:2])).unchanged == 2
        assert len(receiver.received) == fetched
        client.batches.submit("b", Manifest([{"prompt": "Later"}]))
        sources = [row.sources["input"] for row in client.batches.rows("b")]
    assert sources == [f"{receiver.url}/a.png", urls[1], *[str(tmp_path / "first.png")] * 2]


@on_sqlite
def test_warnings_are_counted_before_and_after_the_run(reelq, bench, write):
    write("a.csv", "id,prompt,num_frames\na,A ball,6\nb,A very long prompt,10\nc,A van,9\n")
    flags = "--name", "b", "--max-sequence-length", 3, "--num-outputs", 2
    dry = reelq("submit", "a.csv", *flags, "--dry-run").out
    assert "4 clip(s) would get a warning like that of" in dry and "rounded up" in dry
    assert "2 clip(s) would get a warning like that of b: prompt has 4 words" in dry
    reelq("submit", "a.csv", *flags)
    bench.run(*["ok"] * 6)
    assert "4 clip(s) have a warning like that of" in reelq("batch", "status", "b").out
    assert json.loads(reelq("batch", "status", "b", "--json").out)["job_warnings"][0]["rows"] == 4
