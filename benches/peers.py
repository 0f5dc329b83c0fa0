"""What a user would assemble in place of llmjob. Each gives the HOST:PORT that leads to an engine."""

import os
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from harness import FOLDER, TESTBED, answers, free_port, process, run, wait_until

# What the routers' docs offer to take work off each request.
LEAN = "--log-level error --disable-retries --disable-circuit-breaker"


@contextmanager
def serving(line: str, port: int) -> Iterator[str]:
    with process(line):
        wait_until(lambda: answers(f"127.0.0.1:{port}"))
        yield f"127.0.0.1:{port}"


@contextmanager
def engine() -> Iterator[str]:
    with serving(f"stand-in --port {(port := free_port())}", port) as address:
        yield address


@contextmanager
def tunnel(host: str) -> Iterator[str]:
    """`ssh -L` through the login node, to an engine in a job."""
    port = free_port()
    job = shlex.quote(f"sbatch -w gpu02 -J tunnel -t 30 -o /dev/null --wrap 'stand-in --public --port {port}'")
    run(f"ssh cluster {shlex.quote(f'bash -lc {job}')}")
    try:
        with serving(f"ssh -N -L {port}:gpu02:{port} {host}", port) as address:
            yield address
    finally:
        run("ssh cluster scancel -n tunnel")


@contextmanager
def router(name: str, *workers: str, policy: str = "round_robin") -> Iterator[str]:
    python, module, port = TESTBED / name / "bin/python", name.replace("-", "_"), free_port()
    flags = f"--policy {policy} {LEAN} --prometheus-port {free_port()} --prometheus-host 127.0.0.1"
    urls = " ".join(f"http://{worker}" for worker in workers)
    line = f"{python} -m {module}.launch_router --host 127.0.0.1 --port {port} --worker-urls {urls} {flags}"
    with serving(line, port) as address:
        yield address


@contextmanager
def litellm(worker: str) -> Iterator[str]:
    config, port = FOLDER / "litellm.yaml", free_port()
    model = f"{{model: openai/m, api_key: none, api_base: 'http://{worker}/v1'}}"
    config.write_text(f"model_list: [{{model_name: m, litellm_params: {model}}}]")
    os.environ["OPENAI_API_KEY"] = os.environ["LITELLM_MASTER_KEY"] = f"sk-{secrets.token_hex(32)}"
    program = f"env LITELLM_LOCAL_MODEL_COST_MAP=True LITELLM_LOG=ERROR {TESTBED}/litellm/bin/litellm"
    with serving(f"{program} --config {config} --host 127.0.0.1 --port {port}", port) as address:
        yield address


@contextmanager
def nginx(worker: str) -> Iterator[str]:
    config, port = FOLDER / "nginx.conf", free_port()
    scratch = " ".join(f"{kind}_temp_path {FOLDER};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config.write_text(f"""
        daemon off; master_process off; pid {FOLDER}/nginx.pid; user root; events {{ worker_connections 4096; }}
        http {{
            access_log off; keepalive_requests 1000000; {scratch}
            upstream engine {{ server {worker}; keepalive 512; keepalive_requests 1000000; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{ proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";
                              proxy_buffering off; }}
            }}
        }}""")
    with serving(f"{TESTBED}/nginx/bin/nginx -e stderr -c {config}", port) as address:
        yield address
