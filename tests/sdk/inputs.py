"""Checks on the kinds of input, for tests/it/inputs.rs. The mock answers `repeat` with the picture that it was sent."""

import base64
import csv
import datetime
import gzip
import io
import json
import subprocess
import wave
from pathlib import Path

import llmjob
import odf.opendocument
import odf.table
import odf.text
import openpyxl
import pandas
import polars
import pyarrow
import pyarrow.parquet
import xlwt
from PIL import Image

csv.field_size_limit(1 << 30)
RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def batch(*words, code=0, stdin=None):
    done = subprocess.run(["llmjob", "batch", *words, "--endpoint", "m"], check=False, capture_output=True, text=True, input=stdin)
    assert done.returncode == code, (done.returncode, done.stderr)
    return done


def rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def flag(size=(64, 32)):
    """Red on the left, and blue on the right."""
    picture = Image.new("RGB", size, BLUE)
    picture.paste(RED, (0, 0, size[0] // 2, size[1]))
    return picture


def received(url):
    picture = Image.open(io.BytesIO(base64.b64decode(url.split(",")[1])))
    assert picture.format in ("JPEG", "PNG") and picture.getexif().get(0x0112, 1) == 1
    return picture.convert("RGB")


def halves(url):
    picture = received(url)
    pixels = (picture.getpixel((picture.width * quarter // 4, picture.height // 2)) for quarter in (1, 3))
    return tuple(tuple(255 * (value > 127) for value in pixel) for pixel in pixels)


def pictures():
    Path("in/sub").mkdir(parents=True)
    for kind in ("png", "JPG", "webp", "gif", "bmp", "tif"):
        flag().save(f"in/sub/flag.{kind}")
    flag().convert("CMYK").save("in/print.jpg")
    turned = Image.Exif()
    turned[0x0112] = 6
    flag().rotate(90, expand=True).save("in/turned.jpg", exif=turned)
    flag((3000, 1500)).convert("P").save("in/large.png")
    Image.new("RGBA", (32, 32), (0, 0, 0, 0)).save("in/clear.png")
    Image.new("I;16", (32, 32), 4095).save("in/twelve-bits.tif")
    flag().save("in/fax.tiff", save_all=True, append_images=[flag().rotate(180)])
    Image.new("1", (20_000, 20_000)).save("in/bomb.png")
    whole = Path("in/sub/flag.JPG").read_bytes()
    for name, contents in {"cut.jpg": whole[:-40], "empty.png": b"", ".hidden.jpg": whole, "notes.docx": b"a"}.items():
        Path("in", name).write_bytes(contents)

    said = batch("in", "-o", "out.csv", "--prompt", "repeat").stderr
    table = rows("out.csv")
    assert [row["path"] for row in table] == sorted(row["path"] for row in table) and len(table) == 16, len(table)
    assert "1 file" in said, said
    errors = {row["path"]: row["error"] for row in table if row["error"]}
    assert errors.keys() == {"bomb.png", "cut.jpg", "empty.png"}, errors
    assert "20000 by 20000 pixels" in errors["bomb.png"] and "cut short" in errors["cut.jpg"], errors
    answers = {(row["path"], row["page"]): row["answer"] for row in table if not row["error"]}
    assert received(answers["large.png", ""]).size == (2896, 1448)
    assert halves(answers.pop(("clear.png", ""))) == (WHITE, WHITE)
    assert halves(answers.pop(("twelve-bits.tif", "1"))) == (WHITE, WHITE)
    assert halves(answers.pop(("fax.tiff", "2"))) == (BLUE, RED)
    assert {name: halves(url) for name, url in answers.items()} == dict.fromkeys(answers, (RED, BLUE))


def resuming():
    def asked():
        status = json.loads(subprocess.check_output(["llmjob", "status", "--json"]))
        return status["keys"][0]["counts"]["requests"]

    Path("in").mkdir()
    for name in "bcd":
        Path(f"in/{name}.txt").write_text(f"letter {name}")
    batch("in", "-o", "in/out.csv", "--prompt", "say {text}")
    before = asked()
    Path("in/a.txt").write_text("new")
    Path("in/c.txt").write_text("changed")
    Path("in/d.txt").unlink()
    batch("in", "-o", "in/out.csv", "--prompt", "say {text}")
    assert [(row["path"], row["answer"]) for row in rows("in/out.csv")] == [
        ("a.txt", "new"),
        ("b.txt", "letter b"),
        ("c.txt", "changed"),
    ]
    assert asked() - before == 2

    Path("other").mkdir()
    Path("other/e.txt").write_text("letter e")
    assert "other files" in batch("other", "-o", "in/out.csv", "--prompt", "say {text}", code=2).stderr
    assert len(rows("in/out.csv")) == 3
    assert "which file" in batch("other", "-o", "out.npy", "--embed", "text", code=2).stderr
    shown = batch("other", "-o", "a.csv", "--system", "Read {text}", "--prompt", "Hi", "--dry-run").stdout
    assert json.loads(shown)["body"]["messages"][0]["content"] == "Read letter e"

    Path("other/e.txt").write_bytes("café".encode("cp1252"))
    batch("other", "-o", "legacy.csv", "--prompt", "say {text}", "--encoding", "windows-1252")
    assert rows("legacy.csv")[0]["answer"] == "café"


def typed_pdf(*pages, font="/Subtype/Type1/BaseFont/Helvetica", annotations=""):
    objects = ["<</Type/Catalog/Pages 2 0 R>>", "", f"<</Type/Font{font}>>"]
    for drawing in pages:
        objects.append(f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream")
        page = f"/Parent 2 0 R/MediaBox[0 0 144 72]/Resources<</Font<</F 3 0 R>>>>/Contents {len(objects)} 0 R"
        objects.append(f"<</Type/Page{page}/Annots[{annotations}]>>")
    kids = " ".join(f"{5 + 2 * page} 0 R" for page in range(len(pages)))
    objects[1] = f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"
    text, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, one in enumerate(objects, 1):
        index += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{one}\nendobj\n"
    return f"{text}{index}trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(text)}\n%%EOF"


def pdfs():
    Path("in").mkdir()
    flag((144, 72)).save("in/scan.pdf", resolution=72)
    lines = "BT /F 9 Tf 9 50 Td [(Two)-400(wo)20(rds)] TJ 0 -12 Td (and a line) Tj ET"
    Path("in/typed.pdf").write_text(typed_pdf(lines, "BT /F 9 Tf 9 50 Td (Overleaf) Tj ET"))
    Path("in/wrong.pdf").write_text("<html>")

    batch("in", "-o", "seen.csv", "--prompt", "repeat")
    scan, first, second, wrong = rows("seen.csv")
    assert halves(scan["answer"]) == (RED, BLUE) and received(first["answer"]).size == (300, 150)
    assert received(first["answer"]).convert("L").getextrema()[0] < 100, "its letters are drawn"
    assert [row["page"] for row in (scan, first, second)] == ["1", "1", "2"] and "no PDF" in wrong["error"]

    batch("in", "-o", "read.csv", "--prompt", "{text}", "--labels", "leaf,line")
    scan, first, second, _ = rows("read.csv")
    assert [(row["text"], row["answer"]) for row in (first, second)] == [
        ("Two words\nand a line", "line"),
        ("Overleaf", "leaf"),
    ]
    assert "no text layer" in scan["error"] and not scan["answer"], scan


def omissions():
    Path("in").mkdir()
    font = "/Subtype/Type0/Encoding/UniJIS-UCS2-H/BaseFont/HeiseiMin-W3/DescendantFonts[<</Type/Font/Subtype/CIDFontType0"
    font += "/BaseFont/HeiseiMin-W3/CIDSystemInfo<</Registry(Adobe)/Ordering(Japan1)/Supplement 2>>"
    font += "/FontDescriptor<</Type/FontDescriptor/FontName/HeiseiMin-W3/Flags 6>>>>]"
    Path("in/font.pdf").write_text(typed_pdf("BT /F 9 Tf 9 50 Td <65E5672C> Tj ET", font=font))
    flag().save("in/scan.pdf")
    scan = Path("in/scan.pdf").read_bytes()
    start = scan.index(b"\xff\xd8")
    Path("in/scan.pdf").write_bytes(scan[:start] + bytes(200) + scan[start + 200 :])
    batch("in", "-o", "out.csv", "--prompt", "repeat", code=1)
    assert [("font" in row["error"], "picture" in row["error"]) for row in rows("out.csv")] == [(True, False), (False, True)]

    Path("forms").mkdir()
    for name, value in {"blank": "", "filled": "Oslo"}.items():
        field = f"<</Subtype/Widget/FT/Tx/T(city)/V({value})/Rect[9 9 99 29]>>"
        Path(f"forms/{name}.pdf").write_text(typed_pdf("BT /F 9 Tf 9 50 Td (City) Tj ET", annotations=field))
    batch("forms", "-o", "forms.csv", "--prompt", "repeat")
    blank, filled = rows("forms.csv")
    assert not blank["error"] and "form was filled in" in filled["error"], (blank, filled)


def columns():
    Path("data").mkdir()
    flag().save("data/flag.png")
    contents = Path("data/flag.png").read_bytes()
    Path("data/in.csv").write_text("file\nflag.png\nhttp://127.0.0.1:1/a.png\ngone.png\n")
    batch("data/in.csv", "-o", "named.csv", "--prompt", "say {file}")
    assert rows("named.csv")[0]["answer"] == "flag.png"
    batch("data/in.csv", "-o", "opened.csv", "--prompt", "repeat", "--attach", "file")
    here, remote, gone = rows("opened.csv")
    assert halves(here["answer"]) == (RED, BLUE) and "never fetches" in remote["error"] and "cannot be opened" in gone["error"]

    pictures = pyarrow.table({"image": [{"bytes": contents, "path": "a.png"}], "plain": [contents]})
    pyarrow.parquet.write_table(pictures, "in.parquet")
    for column in pictures.column_names:
        batch("in.parquet", "-o", f"{column}.parquet", "--prompt", "repeat", "--attach", column)
        (row,) = pyarrow.parquet.read_table(f"{column}.parquet").to_pylist()
        assert halves(row["answer"]) == (RED, BLUE) and row["plain"] == contents
        assert "--attach" in batch("in.parquet", "-o", "a.csv", "--prompt", f"Describe {{{column}}}", code=2).stderr
    sorting = batch("data", "-o", "a.csv", "--prompt", "Is it red?", "--labels", "yes,no", "--dry-run")
    assert json.loads(sorting.stdout).items() >= {"url": "/v1/labels", "attachment": "data/flag.png"}.items()
    assert "data/in.csv" in batch("data", "-o", "a.csv", "--prompt", "repeat", "--attach", "file", code=2).stderr

    Path("in.csv").write_text(f"file\nflag.png\n{Path('data/flag.png').absolute()}\n")
    batch("data/in.csv", "in.csv", "-o", "both.csv", "--prompt", "repeat", "--attach", "file")
    *_, relative, absolute = rows("both.csv")
    assert "--paths-from" in relative["error"] and halves(absolute["answer"]) == (RED, BLUE)


def recordings():
    Path("in").mkdir()
    noise, quiet = b"\x00\x40\x00\x40\x00\xc0\x00\xc0" * 4000, bytes(32_000)
    with wave.open("in/talk.wav", "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes(noise * 26 + quiet + noise * 20)
    Path("in/wrong.mp3").write_text("no sound")
    batch("in", "-o", "out.csv", "--transcribe")
    talk, wrong = rows("out.csv")
    first, second = json.loads(talk["segments"])
    assert talk["answer"] == "heard heard" and "damaged" in wrong["error"], (talk, wrong)
    assert first["start"] == 1 and 27 < second["start"] < 28, "it is cut in the pause"

    # These frames are silence, at 64 kbit/s and 32,000 samples a second. The first says that a minute follows.
    Path("mp3").mkdir()
    frame = b"\xff\xfb\x58\xc0".ljust(288, b"\0")
    header = frame[:21] + b"Xing" + (1).to_bytes(4) + (1667).to_bytes(4) + b"Lavf58.76"
    whole = header.ljust(len(frame), b"\0") + frame * 1667
    Path("mp3/cut.mp3").write_bytes(whole[: len(whole) // 3])
    Path("mp3/joined.mp3").write_bytes(whole * 2)
    batch("mp3", "-o", "mp3.csv", "--transcribe")
    cut, joined = rows("mp3.csv")
    assert "20 of its 60 seconds" in cut["error"] and json.loads(joined["segments"])[-1]["start"] > 90, (cut, joined)

    line = {"custom_id": "a", "method": "POST", "url": "/v1/audio/transcriptions", "body": {"file": "in/talk.wav"}}
    Path("in.jsonl").write_text(json.dumps(line))
    batch("in.jsonl", "-o", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["response"]["body"]["text"] == "heard heard"


def workbooks():
    book = openpyxl.Workbook()
    book.active.append(["other"])
    sheet = book.create_sheet("Data")
    sheet.append(["value"])
    for value in ("007", 7, 8.0, 0.1 + 0.2, 0.25, datetime.date(2026, 3, 4), True, "=1+1", 1234567890123456, datetime.time(1, 2, 3, 456000)):
        sheet.append([value])
    sheet["A3"].number_format, sheet["A6"].number_format, sheet["A9"].data_type = "000", "0%", "s"
    book.save("in.xlsx")
    batch("in.xlsx", "--sheet", "Data", "-o", "out.xlsx", "--prompt", "say {value}")
    answers = list(openpyxl.load_workbook("out.xlsx").active["B"])
    shown = ["answer", "007", "007", "8", "0.3", "25%", "2026-03-04", "TRUE", "=1+1", "1234567890123456", "01:02:03.456"]
    assert [cell.value for cell in answers] == shown
    assert {cell.data_type for cell in answers} == {"s"}
    assert "Data" in batch("in.xlsx", "--sheet", "Dta", "-o", "a.csv", "--prompt", "{value}", code=2).stderr

    sheet["A9"].data_type = "f"
    book.save("in.xlsx")
    assert "formula in A9" in batch("in.xlsx", "--sheet", "Data", "-o", "a.csv", "--prompt", "{value}", code=2).stderr


def older_workbooks():
    def answers(name):
        batch(name, "--sheet", "2", "-o", f"{name}.csv", "--prompt", "say {a}|{b}|{c}")
        return [row["answer"] for row in rows(f"{name}.csv")]

    book = xlwt.Workbook()
    book.add_sheet("Other").write(1, 0, 1, xlwt.easyxf(num_format_str="0.000"))
    sheet = book.add_sheet("Data")
    table = [[("a", "@"), ("b", "@"), ("c", "@")], [(7, "000"), (8.0, "General"), (0.25, "0%")], [(1 / 3, '0.0" €"'), ("x", "@")]]
    for row, cells in enumerate(table):
        for column, (value, code) in enumerate(cells):
            sheet.write(row, column, value, xlwt.easyxf(num_format_str=code))
    book.save("in.xls")
    assert answers("in.xls") == ["007|8|25%", "0.3 €|x|"]

    def add_row(sheet, *cells, **repeats):
        row = odf.table.TableRow(**repeats)
        for shown, attributes in cells:
            cell = odf.table.TableCell(valuetype="float" if attributes else "string", **attributes)
            cell.addElement(odf.text.P(text=shown))
            row.addElement(cell)
        sheet.addElement(row)

    book = odf.opendocument.OpenDocumentSpreadsheet()
    other, sheet = odf.table.Table(name="Other"), odf.table.Table(name="Data")
    add_row(other, ("1.000", {"value": 1}))
    add_row(sheet, ("a", {}), ("b", {}), ("c", {}))
    add_row(sheet, ("007", {"value": 7, "numbercolumnsrepeated": 2}), ("<1", {"value": 0.5}), numberrowsrepeated=2)
    add_row(sheet, ("8.0", {"value": 8}), ("x", {}), ("1.23E+15", {"value": 1234567890123456}))
    book.spreadsheet.addElement(other)
    book.spreadsheet.addElement(sheet)
    book.save("in.ods")
    assert answers("in.ods") == ["007|007|<1", "007|007|<1", "8|x|1234567890123456"]


def shards():
    Path("data").mkdir()
    for number, text in enumerate("ab"):
        pandas.DataFrame({"text": [text]}).to_parquet(f"data/{number}.parquet")
        Path(f"{number}.csv.gz").write_bytes(gzip.compress(f"text\n{text}\n".encode()))
    Path("in.jsonl.zst").write_bytes(pyarrow.compress(b'{"text": "a"}\n{"text": "b"}\n', "zstd"))
    for number, inputs in enumerate(["data", "data/0.parquet data/1.parquet", "0.csv.gz 1.csv.gz", "in.jsonl.zst"]):
        batch(*inputs.split(), "-o", f"out{number}.jsonl.gz", "--prompt", "say {text}")
        lines = gzip.decompress(Path(f"out{number}.jsonl.gz").read_bytes()).splitlines()
        assert [json.loads(line)["answer"] for line in lines] == ["a", "b"], inputs

    day = datetime.date(2026, 3, 4)
    pandas.DataFrame({"text": ["a", "b"], "year": [2020, 2021], "place": "x/y", "day": day}).to_parquet("parts", partition_cols=["year", "place"])
    Path("parts/~$open.xlsx").write_text("a lock")
    for prompt, answers in {"say {year}{text}": ["2020a", "2021b"], "say {year}": ["2020", "2021"]}.items():
        batch("parts", "-o", f"{len(prompt)}.parquet", "--prompt", prompt)
        joined = pandas.read_parquet(f"{len(prompt)}.parquet")
        assert joined["answer"].tolist() == answers and joined["place"].tolist() == ["x/y"] * 2, joined
        assert joined["day"].tolist() == [day] * 2, "a file's own columns keep their types"

    Path("other.csv").write_text("words\nc\n")
    assert "other.csv" in batch("0.csv.gz", "other.csv", "-o", "a.csv", "--prompt", "{text}", code=2).stderr
    printed = batch("-", "-o", "-", "--prompt", "say {text}", stdin='{"text": "a"}\n').stdout
    assert json.loads(printed)["answer"] == "a" and not Path("-").exists()


def saved_by_pandas():
    def answers(name, prompt):
        batch(name, "-o", f"{name}.csv", "--prompt", prompt)
        return [row["answer"] for row in rows(f"{name}.csv")]

    pandas.DataFrame({"text": "a"}, index=pandas.RangeIndex(101, 700, 2, name="id")).to_parquet("ids.parquet")
    assert answers("ids.parquet", "say {id}") == [str(number) for number in range(101, 700, 2)]
    batch("ids.parquet", "-o", "twice.parquet", "--prompt", "say {text}", "--samples", "2", "--limit", "2")
    assert pandas.read_parquet("twice.parquet").index.tolist() == [101, 101, 103, 103]
    batch("ids.parquet", "-o", "ids.xlsx", "--prompt", "say {text}", "--limit", "1")
    assert openpyxl.load_workbook("ids.xlsx").active["B2"].value == 101

    pandas.DataFrame({"text": ["a"], "year": 2020}).to_parquet("lr=1", partition_cols=["year"])
    assert answers("lr=1", "say {year}") == ["2020"] and "lr" not in rows("lr=1.csv")[0]

    Path("shards").mkdir()
    pandas.DataFrame({"n": [1], "bytes": [b"\x89"], "note": [None], "share": [1]}).to_parquet("shards/0.parquet")
    pandas.DataFrame({"note": [[7]], "n": [2], "bytes": [b"\x90"], "share": [0.5]}).to_parquet("shards/1.parquet")
    batch("shards", "-o", "joined.parquet", "--prompt", "say {n}")
    joined = pyarrow.parquet.read_table("joined.parquet").to_pydict()
    assert joined.items() >= {"n": [1, 2], "bytes": [b"\x89", b"\x90"], "note": [None, [7]], "share": ["1", "0.5"]}.items()
    assert pandas.read_parquet("joined.parquet")["n"].tolist() == [1, 2]
    pandas.DataFrame({"n": [3], "bytes": [b""], "note": ["x"], "share": [1]}).to_parquet("shards/2.parquet")
    assert "the column note" in batch("shards", "-o", "a.parquet", "--prompt", "say {n}", code=2).stderr

    born = [datetime.date(1850, 5, 5), datetime.date(1999, 1, 2), datetime.date(2000, 1, 2)]
    grouped = pandas.DataFrame({"group": ["A", "A", "B"], "key": [1, 2, 1], "born": born}).set_index(["group", "key"])
    for name in ("grouped.xlsx", "grouped.ods"):
        grouped.to_excel(name)
        assert answers(name, "say {group} {born}") == ["A 1850-05-05", "A 1999-01-02", "B 2000-01-02"], name


def values():
    def ask(source, **options):
        return llmjob.batch(source, endpoint="m", **options)

    said = {"prompt": "say {text}"}
    assert [row["answer"] for row in ask(["a", "b"], **said)] == ["a", "b"]
    assert ask([{"text": "a", "n": 1}], **said)[0].items() >= {"n": 1, "answer": "a"}.items()
    assert ask(pandas.Series(["a"], index=[5]), **said)["answer"].to_dict() == {5: "a"}
    assert ask(polars.Series(["a"]), **said)["answer"].to_list() == ["a"]
    assert ask(pyarrow.table({"text": ["a", "b"]}), **said)["answer"].to_pylist() == ["a", "b"]
    moment = pandas.Timestamp("2020-01-02 03:04:05").as_unit("ns").to_datetime64()
    assert [row["answer"] for row in ask([pandas.NA, pandas.NaT, moment], **said)] == [None, None, "2020-01-02 03:04:05"]
    chats = pandas.DataFrame({"messages": [[{"role": "user", "content": "say a"}]]})
    assert ask(chats)["answer"].tolist() == ["a"]

    flag().save("flag.png")
    assert [halves(row["answer"]) for row in ask([flag(), Path("flag.png")], prompt="repeat")] == [(RED, BLUE)] * 2
    mixed = ask([{"cell": flag()}, {"cell": b"words"}], prompt="say {cell}")
    assert "--attach" in mixed[0]["error"] and mixed[1]["answer"] == "words", mixed

    for wrapped in (bytearray, io.BytesIO):
        assert halves(ask([wrapped(Path("flag.png").read_bytes())], prompt="repeat")[0]["answer"]) == (RED, BLUE)
    (grey,) = ask([Image.frombytes("I;16B", (8, 8), b"\x80\x00" * 64)], prompt="repeat")
    assert abs(received(grey["answer"]).convert("L").getpixel((0, 0)) - 128) < 3
    either = {"properties": {"n": {"type": ["string", "integer"]}}}
    answered = ask(pyarrow.record_batch({"m": ["1", '"x"']}), prompt='say {{"n": {m}}}', schema=either)
    assert answered["n"].to_pylist() == ["1", '"x"'], answered
