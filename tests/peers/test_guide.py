"""The commands of docs/guide.md, in an empty folder and a fresh virtual environment."""

import json
import os
import re
import shlex
import subprocess
import sys
import venv

import llama_server
import memorised
import ours


def commands():
    """Each line of the guide's `sh` blocks."""
    blocks = re.findall(r"```sh\n(.*?)```", (ours.ROOT / "docs" / "guide.md").read_text(), re.DOTALL)
    return [line for block in blocks for line in block.splitlines()]


def call(chat):
    response = {"object": "chat.completion", "choices": [{"message": chat[1], "finish_reason": "stop"}]}
    return {"request": {"model": "ours", "messages": chat[:1], "temperature": 0}, "response": response}


def test_from_logged_calls_to_a_served_drafter(tmp_path):
    folder, tools = tmp_path / "work", tmp_path / "tools"
    folder.mkdir()
    model = memorised.target(tmp_path / "model", "qwen3")
    llama_server.converted(model, folder / "target.gguf")
    ours.write_lines(folder / "calls.jsonl", [call(chat) for chat in memorised.chats() * 3])
    subprocess.run([ours.ROOT / "scripts" / "wheel.sh", tools], check=True)
    venv.create(tmp_path / "venv", with_pip=True)
    path = f"{tmp_path / 'venv' / 'bin'}:/usr/bin:/bin"
    environment = {"PATH": path, "HOME": str(tmp_path), "MODEL": str(model), "WHEELS": str(tools)}

    def run(line):
        return subprocess.check_output(line, shell=True, cwd=folder, env=environment, text=True)

    *first, serve, measure = commands()
    for line in first:
        print(line, run(line), sep="\n")
    assert run("python -c 'import dflash_plugin, dflash_sink; print(dflash_plugin.PROTOCOL)'") == "1\n"
    port = llama_server.free_port()
    _, *flags = shlex.split(serve.replace("8080", str(port)))
    with llama_server.started([sys.executable, llama_server.__file__, *flags], port, cwd=folder, env=os.environ):
        found = json.loads(run(measure.replace("8080", str(port)) + " --json"))
    print(found["acceptance"], found["server"]["acceptance"])
    assert found["acceptance"] > 1.1 and abs(found["server"]["acceptance"] / found["acceptance"] - 1) < 0.02
