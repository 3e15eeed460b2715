"""Files as people save them give the same jobs as clean ones, or a message."""

import datetime
import io
import json
import tracemalloc
import zipfile

import openpyxl
import pytest

from reelq.client import Manifest
from reelq.client.manifest import readers
from reelq.client.manifest import workbook as workbooks
from reelq.spec.errors import InvalidRequest
from support.batches import LFS_POINTER

CLEAN = [
    dict(prompt="A café robot, slowly", size="1280x720", fps=24, guidance_scale=6.5, scene="a"),
    dict(prompt='A sign says "stop"\nat dusk', size="480p", num_frames=49, scene="b"),
]
CSV = (
    "prompt,size,fps,guidance_scale,num_frames,scene\n"
    '"A café robot, slowly",1280x720,24,6.5,,a\n'
    '"A sign says ""stop""\nat dusk",480p,,,49,b\n'
)
GERMAN = (
    "sep=;\nLauf 7; Entwurf\n;;;;;\n Prompt ;SIZE;Fps;Guidance Scale;num-frames;Scene;\n"
    "A café robot, slowly;1280 \N{MULTIPLICATION SIGN} 720;24,0;6,5;;a;\n;;;;;;\n\n"
    '"A sign says ""stop""\nat dusk"; 480P;;;49,0;b ;\n'
)
TSV = (
    "scene\tnum_frames\tprompt\tguidance\tfps\tresolution\n"
    "a\t\tA café robot, slowly\t6.50\t24.0\t1280X720\n"
    'b\t49.0\t"A sign says ""stop""\nat dusk"\t\t\t480\n'
)
PANDAS = (
    CSV.replace("prompt,", ",prompt,").replace('\n"A c', '\n0,"A c').replace('\n"A s', '\n1,"A s')
)
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


def workbook(*sheets, merge=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for table in sheets:
        sheet = book.create_sheet()
        for row in table:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    book.save(file := io.BytesIO())
    return file.getvalue()


SHEET = [
    ["Prompts for run 7"],
    [],
    [None, "Prompt", "Size", "FPS", "Guidance scale", "num_frames", "scene"],
    [None, CLEAN[0]["prompt"], "1280x720", 24.0, 6.5, None, "a"],
    [],
    [None, CLEAN[1]["prompt"], 480, None, None, "49", "b"],
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        manifest = Manifest(tmp_path / name, **options)
        len(manifest)  # This reads it.
        return manifest

    return read


SAME = {
    "clean.csv": CSV,
    "bom.CSV": CSV.encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "german.csv": GERMAN.encode("cp1252"),
    "pandas.csv": PANDAS,
    "spaced.csv": CSV.replace(",a\n", ', "a" \n'),
    "trailing.csv": CSV.replace(",a\n", ",a,\n").replace(",b\n", ",b,\n"),
    "clean.tsv": TSV,
    "excel-unicode.txt": TSV.encode("utf-16"),
    "unmarked.tsv": TSV.encode("utf-16-be"),
    "clean.jsonl": JSONL,
    "powershell.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(True)),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "array.json": json.dumps(CLEAN, indent=2),
    "powershell.json": json.dumps(CLEAN, indent=2, ensure_ascii=False).encode("utf-16"),
    "notepad.json": json.dumps(CLEAN, ensure_ascii=False).encode("utf-8-sig"),
    "ansi.json": json.dumps(CLEAN, ensure_ascii=False).encode("cp1252"),
    "array.jsonl": json.dumps(CLEAN),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in CLEAN),
    "nulls.json": json.dumps([dict(seed=None, id=None, fps="") | row for row in CLEAN]),
    "book.xlsx": workbook([["Notes"]], SHEET),
    "misnamed.csv": workbook(SHEET),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_requests_and_seeds(read, name):
    manifest = read(name, SAME[name])
    assert list(manifest.problems()) == []
    # Stored batches depend on these seeds, and on the ids that they come from.
    assert list(manifest.requests()) == [
        {"prompt": CLEAN[0]["prompt"], "size": "1280x720", "fps": 24, "guidance_scale": 6.5}
        | {"metadata": {"scene": "a"}, "seed": 1059187577},
        {"prompt": CLEAN[1]["prompt"], "size": "480p", "num_frames": 49}
        | {"metadata": {"scene": "b"}, "seed": 337867410},
    ]


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1252", "Ein Roboter fährt über die Straße \N{EN DASH} “schnell”"),
        ("cp1251", "Робот складывает коробки на полку"),
        ("cp932", "ロボットが箱を棚に積む"),
        ("gbk", "机器人把箱子放在架子上"),
        ("cp949", "로봇이 상자를 선반에 쌓는다"),
    ],
)
def test_a_code_page_is_detected_even_in_one_line_of_many(read, encoding, prompt):
    manifest = read("a.txt", ("A ball\n" * 300 + f"{prompt}\n").encode(encoding))
    assert [request["prompt"] for request in manifest.requests()] == ["A ball"] * 300 + [prompt]
    [warning] = manifest.warnings
    assert "is not UTF-8" in warning and "--encoding" in warning


def test_an_unclear_code_page_must_be_named(read):
    content = "Robot układa pudełka".encode("cp1250")
    with pytest.raises(InvalidRequest, match=r"unclear.*--encoding"):
        read("a.txt", content)
    [request] = read("a.txt", content, encoding="cp1250").requests()
    assert request["prompt"] == "Robot układa pudełka"
    # A batch remembers the flag, and the file may have been saved as UTF-8 since.
    [request] = read("a.txt", "Robot układa pudełka", encoding="cp1250").requests()
    assert request["prompt"] == "Robot układa pudełka"


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        (
            "a.txt",
            'A fast, prompt, tidy robot\n\n  "Quoted"; too \n',
            ["A fast, prompt, tidy robot", '"Quoted"; too'],
        ),
        ("a.txt", "[Wide shot] A ball\nA \u2028 cube", ["[Wide shot] A ball", "A \u2028 cube"]),
        ("a.txt", "Prompt\nA ball\n", ["A ball"]),
        ("a.csv", 'prompt\nA ball, red\n"A cube, blue"\n', ["A ball, red", "A cube, blue"]),
        ("a.json", '["A ball", "A cube"]', ["A ball", "A cube"]),
    ],
)
def test_a_bare_list_of_prompts_keeps_its_punctuation(read, name, content, prompts):
    assert [request["prompt"] for request in read(name, content).requests()] == prompts


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt,seed\n"Two\nlines",1\nA ball, red,2\n', "line 4: has 3 cell(s)"),
        ("a.csv", "prompt,note\nA cube,\nA ball, red,\n", "line 3: has 3 cell(s)"),
        ("a.csv", "id,prompt,seed\n1,A cube,1\n2,Cut short\n", "line 3: has 2 cell(s)"),
        ("a.csv", 'prompt,seed\nA cube,1\n"A ball,2\nA car,3\n', "line 3: a quote opens a cell"),
        ("a.csv", "prompt,seed\nA cube,1\nA ball,1.234\n", 'line 3: seed: "1.234" may have'),
        ("a.csv", "prompt,seed\nA cube,1\nA ball,1.23457E+11\n", "rounded by a spreadsheet"),
        ("a.csv", "prompt,seed\nA cube,1\nA ball,2.5\n", 'line 3: seed: "2.5"'),
        ("a.csv", "prompt,fps\nA cube,1\n#REF!,2\n", 'line 3: prompt: "#REF!" marks a missing'),
        ("a.csv", "prompt,fps\nA cube,1\nTotal,1\n", 'line 3: prompt: "Total" does not describe'),
        ("a.csv", "prompt,subjects\nA cube,1\n,2\n", "line 3: prompt: is missing"),
        ("a.csv", 'prompt\nA cube\n"{""subjects"": [1"\n', "starts as a structured prompt"),
        ("a.txt", "# Kitchen\nA cube\n", "line 1: looks like a comment"),
        ("a.jsonl", '{"prompt": "Cut\n{"prompt": "A cube"}\n', "line 1: the JSON is broken"),
        ("a.jsonl", '"A cube"\n\n{"prompt": "a", "prompt": "b"}', 'line 3: the key "prompt" is'),
        ("a.jsonl", '"A cube"\n{"prompt": "A ball", "fps": NaN}', "line 2: fps: NaN"),
        (
            "a.jsonl",
            '"A cube"\n{"prompt": "A \\ud800", "\\udc00": 1}',
            "line 2: prompt: character 3",
        ),
        ("a.jsonl", '"A cube"\n' + "[" * 100_000, "line 2: the JSON nests too deeply"),
        ("a.json", '[\n"A cube",\n\n7]', "item 2: a row is an object"),
        ("a.json", '["A cube", {"prompt": {"a": 1, "a": 2}}]', 'item 2: the key "a" is'),
        ("a.xlsx", workbook([["prompt", "fps"], ["A cube"], ["#N/A", 2]]), "marks a missing"),
        ("a.xlsx", workbook([["prompt", "seed"], ["A cube"], ["A ball", 2**60]]), "row 3: seed: "),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_a_doubtful_row_is_named_and_spoils_no_other(read, name, content, expected):
    manifest = read(name, content)
    [problem] = manifest.problems()
    assert expected in problem
    assert len(manifest) == 1


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.xlsx", "", "is empty"),
        ("a.csv", "text,seed\nA ball,1\n", 'no column named "prompt"'),
        ("a.csv", "prompt,seed\n", "no rows"),
        ("a.csv", "prompt,Seed,seed\nA ball,1,2\n", 'line 1: two columns are named "seed"'),
        ("a.txt", "A café\n".encode() + "A café\n".encode("cp1252"), "is not utf-8 through"),
        ("a.txt", "a" * 3_000_000, "line 1: is over"),
        ("a.json", '[\n{"prompt": "A ball"},\n{"prompt": "A', "item 2: the JSON is broken"),
        ("a.json", '[\n{"prompt": "A ball"}', "item 2: the JSON is broken"),
        ("a.xlsx", workbook([["prompt", "seed"], ["A ball", "=1+1"]]), "the formula in B2"),
        ("a.csv", "prompt,,seed\nA ball,49,1\n", 'line 2: column 2 has "49", and no name'),
        ("a.csv", LFS_POINTER, "Git LFS pointer"),
        ("a.xlsx", workbook(SHEET)[:2000], "not a valid .xlsx"),
        ("a.xlsx", workbook(SHEET, SHEET), "choose one with --sheet"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "binary"),
        ("a.yaml", "- A ball", "use .jsonl"),
    ],
    ids=lambda value: str(value)[:30] if isinstance(value, str) else "",
)
def test_a_file_whose_rows_cannot_be_known_is_refused_whole(read, name, content, expected):
    with pytest.raises(InvalidRequest) as refusal:
        read(name, content)
    assert expected in refusal.value.message


def test_a_workbook_is_read_as_it_looks(read):
    table = [
        ["id", "prompt", "aspect_ratio", "size", "day", "scene"],
        [7.0, "A ball", datetime.time(16, 9), 256, datetime.datetime(2026, 3, 1), "dock"],
        [8, "A cube", 9.16, 256, 0.1 + 0.2, None],
    ]
    manifest = read("a.xlsx", workbook(SHEET, table, merge="F2:F3"), sheet="Sheet1")
    assert [(request["aspect_ratio"], request["metadata"]) for request in manifest.requests()] == [
        ("16:9", {"day": "2026-03-01", "scene": "dock"}),
        ("9:16", {"day": "0.3", "scene": "dock"}),
    ]


XMLNS = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
STRINGS_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
BALL = '<row><c t="s"><v>1</v></c></row>'


def crafted(rows=BALL, strings="", **others):
    """A workbook with this XML below its header, and after the strings "prompt" and "A ball"."""
    with zipfile.ZipFile(io.BytesIO(workbook([]))) as plain:
        parts = {name: plain.read(name).decode() for name in plain.namelist()}
    override = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{STRINGS_TYPE}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", override)
    strings = f"<si><t>prompt</t></si><si><t>A ball</t></si>{strings}"
    parts["xl/sharedStrings.xml"] = f"<sst {XMLNS}>{strings}</sst>"
    rows = f'<sheetData><row><c t="s"><v>0</v></c></row>{rows}</sheetData>'
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {XMLNS}>{rows}</worksheet>"
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in (parts | {f"xl/{key}.xml": text for key, text in others.items()}).items():
            archive.writestr(name, text)
    return file.getvalue()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('<row r="2000000000"><c><v>1</v></c></row>', "not a valid .xlsx"),
        (BALL + '<row r="1048576"><c r="XFD1048576"><v>7</v></c></row>', "Cell limit exceeded"),
    ],
    ids=["row", "cells"],
)
def test_a_workbook_past_a_limit_is_refused(read, rows, expected):
    with pytest.raises(InvalidRequest, match=expected):
        read("a.xlsx", crafted(rows))


def test_only_the_parts_that_are_read_count_towards_a_workbooks_size(read, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_BYTES", 1 << 20)
    assert len(read("a.xlsx", crafted(pivotCache=" " * (2 << 20)))) == 1
    with pytest.raises(InvalidRequest, match="unpacks to more than 1 MiB"):
        read("a.xlsx", crafted(BALL * 40_000))


def test_a_formula_is_read_as_its_stored_result_even_if_that_is_empty(read):
    cells = '<c t="str"><f>"A "&amp;"cube"</f><v>A cube</v></c><c t="str"><f>""</f><v></v></c>'
    [request] = read("a.xlsx", crafted(f"<row>{cells}</row>")).requests()
    assert request["prompt"] == "A cube"


def test_a_folder_is_its_json_files_in_order(tmp_path):
    (tmp_path / "b.JSON").write_text(json.dumps({"subjects": ["A cube"]}, indent=2))
    (tmp_path / "a.json").write_text('{"prompt_path": "prompts/ball.json"}')
    (tmp_path / "c.json").write_text('{\n"prompt":')
    (tmp_path / "._a.json").write_bytes(b"\0\5\x16\7")
    (tmp_path / "notes.txt").write_text("Not a row")
    (tmp_path / "prompts").mkdir()
    (tmp_path / "prompts/ball.json").write_text('{"subjects": ["A ball"]}', "utf-16")
    manifest = Manifest(tmp_path)
    prompts = [request["prompt"] for request in manifest.requests()]
    assert prompts == [{"subjects": ["A ball"]}, {"subjects": ["A cube"]}]
    [problem] = manifest.problems()
    assert problem.startswith("c.json: item 1: the JSON is broken")
    assert "subfolder prompts" in manifest.warnings[0]


def test_an_array_streams_in_a_fraction_of_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD_CHARACTERS", 10_000)
    prompts = [f"{number} " + "balls " * (number % 1000) + "roll" for number in range(7000)]
    file = tmp_path / "a.json"
    file.write_text(json.dumps(prompts, indent=1))
    tracemalloc.start()
    try:
        manifest = Manifest(file)
        assert len(manifest) == len(prompts)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [request["prompt"] for request in manifest.requests()] == prompts
    assert peak < file.stat().st_size / 4
