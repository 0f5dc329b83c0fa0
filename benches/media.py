"""Folders of pictures and recordings, against a script that sends the same files, already prepared, to the same engine."""

import base64
import csv
import io
import json
import math
import random
import shlex
import shutil
import struct
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from PIL import Image
from streams import connect

from footprint import peak_of
from harness import FOLDER, STAND_IN, endpoint, interleaved, load, on_vllm, process, report, run, table
from paths import paced

FILES = FOLDER / "files"
OUTPUT = FOLDER / "media.csv"
PROMPT = "What is this?"
# Each round sends the same files, so nothing may be kept from the one before.
NO_CACHES = "--enforce-eager --no-enable-prefix-caching --mm-processor-cache-gb=0"
SAMPLES_A_SECOND = 16_000


def fill_folder(suffix: str, files: Iterator[bytes]) -> list[Path]:
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    for number, contents in enumerate(files):
        (FILES / f"{number:06}{suffix}").write_bytes(contents)
    return sorted(FILES.iterdir())


def photograph(seed: int, size: tuple[int, int]) -> bytes:
    blots = Image.frombytes("RGB", (32, 24), random.Random(seed).randbytes(32 * 24 * 3))
    file = io.BytesIO()
    blots.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def tune(seed: int, seconds: int) -> bytes:
    dice, file = random.Random(seed), io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, SAMPLES_A_SECOND, 0, "NONE", ""))
        for _ in range(seconds):
            step = 2 * math.pi * dice.randint(200, 800) / SAMPLES_A_SECOND
            samples = [round(8000 * math.sin(step * at)) for at in range(SAMPLES_A_SECOND)]
            sound.writeframes(struct.pack(f"<{len(samples)}h", *samples))
    return file.getvalue()


def by_llmjob(question: str) -> None:
    for earlier in FOLDER.glob(f"{OUTPUT.name}*"):
        earlier.unlink()
    run(f"llmjob batch {FILES} -o {OUTPUT} --endpoint media {question}")
    with OUTPUT.open() as rows:
        if errors := [row["error"] for row in csv.DictReader(rows) if row["error"]]:
            raise RuntimeError(errors[0])


def by_script(address: str, route: str, content_type: str, bodies: list[bytes]) -> None:
    def post(body: bytes) -> None:
        with closing(connect(address)) as connection:
            connection.request("POST", route, body, {"content-type": content_type})
            response = connection.getresponse()
            answer = response.read()
            if response.status != 200:
                raise RuntimeError(answer)

    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(post, bodies))


def compare(ours: Callable[[], None], theirs: Callable[[], None]) -> None:
    def seconds_of(way: Callable[[], None]) -> float:
        started = time.monotonic()
        way()
        return time.monotonic() - started

    theirs()  # The engine's first requests are slower.
    seconds = interleaved({"llmjob": ours, "script": theirs}, seconds_of)
    table({"seconds": seconds})
    report("the rate, of the script's", seconds["script"], seconds["llmjob"], at_least=0.95)


def pictures() -> None:
    """Eight photographs of 2 million pixels, on the real vLLM with SmolVLM-256M."""

    def chat(file: Path) -> bytes:
        url = f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
        messages = [{"role": "user", "content": content}]
        return json.dumps({"model": "m", "messages": messages, "max_tokens": 4, "temperature": 0}).encode()

    bodies = list(map(chat, fill_folder(".jpg", (photograph(seed, (1600, 1200)) for seed in range(8)))))
    flags = f"{NO_CACHES} --max-model-len=512 --mm-processor-kwargs.do_image_splitting=false"
    with on_vllm("media", "vision", flags) as address:
        compare(
            lambda: by_llmjob(f"--prompt {shlex.quote(PROMPT)} --max-tokens 4 --temperature 0"),
            lambda: by_script(address, "/v1/chat/completions", "application/json", bodies),
        )


def recordings() -> None:
    """Twelve recordings of 20 s, on the real vLLM with whisper-tiny."""

    def form(file: Path) -> bytes:
        head = "--part\r\ncontent-disposition: form-data; name={}\r\n\r\n"
        fields = {"model": "m", "language": "en", "response_format": "verbose_json"}
        text = "".join(head.format(f'"{name}"') + f"{value}\r\n" for name, value in fields.items())
        return (text + head.format('"file"; filename="a.wav"')).encode() + file.read_bytes() + b"\r\n--part--\r\n"

    bodies = list(map(form, fill_folder(".wav", (tune(seed, 20) for seed in range(12)))))
    with on_vllm("media", "speech", NO_CACHES) as address:
        compare(
            lambda: by_llmjob("--transcribe --language en"),
            lambda: by_script(address, "/v1/audio/transcriptions", "multipart/form-data; boundary=part", bodies),
        )


def decoding() -> None:
    """The delay of a mock engine's tokens, while a batch on the same endpoint scales down photographs of 12 million pixels."""
    large = photograph(0, (4000, 3000))
    fill_folder(".jpg", (large + str(number).encode() for number in range(200)))
    with endpoint("media", f"{STAND_IN} --on local") as address:

        def delay() -> float:
            return float(load(address, 8, 3, **paced(50, 20))["token_delay_p99_ms"])

        alone = delay()
        with process(f"llmjob batch {FILES} -o {FOLDER}/decoded.csv --endpoint media --prompt Hi --max-tokens 1") as batch:
            time.sleep(2)
            beside = delay()
            if batch.poll() is not None:
                raise RuntimeError("the batch has ended before the streams")
    print(f"a token's delay, p99: {alone:.1f} ms alone, {beside:.1f} ms beside the batch")
    report("the delay beside the batch, in ms", [beside], [1], at_most=20)


def many_pictures() -> None:
    """Time and memory to check a folder of 100,000 small pictures, and to ask a mock engine about each."""
    small = photograph(0, (160, 120))
    fill_folder(".jpg", (small + str(number).encode() for number in range(100_000)))
    command = shlex.split(f"llmjob batch {FILES} -o {FOLDER}/many.csv {STAND_IN} --on local --prompt Hi --max-tokens 1")
    seconds, _ = peak_of([*command, "--dry-run"])
    report("seconds to list and check them", [seconds], [1], at_most=10)
    seconds, peak = peak_of([*command, "--parallel", "64"])
    report(f"MB to ask about them, in {seconds:.0f} s", [peak], [1], at_most=300)
