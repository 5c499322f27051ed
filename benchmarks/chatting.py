"""Contenders that answer chat requests. The servers get the same requests from the same client."""

import atexit
import json
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from peers import THREADS, torch_setting


def answering(case, answer, clients=1):
    """Each turn has prompts of its own, or a server would find them in its cache."""
    prompts = iter(case["prompts"])

    def turn(warming):
        count, tokens = (clients, 8) if warming else (case["requests"], case["out"])
        conversations = [[{"role": "user", "content": next(prompts)}] for _ in range(count)]
        with ThreadPoolExecutor(clients) as pool:
            texts, counts = zip(*pool.map(answer, conversations, [tokens] * count), strict=True)
        turn.items = sum(counts)
        return list(texts)

    return turn


def served(case, command):
    """Start a server, given its command less the port's number."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([*map(str, command), str(port)], stdin=subprocess.DEVNULL)
    atexit.register(server.kill)

    def answer(messages, tokens):
        body = {
            "model": case["model"],
            "messages": messages,
            "temperature": 0,
            "max_tokens": tokens,
        }
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            response = connection.getresponse()
            if response.status == 503:  # It is still loading.
                raise ConnectionError
            if "choices" not in (reply := json.load(response)):
                raise RuntimeError(reply)
        return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]

    while server.poll() is None:
        with suppress(ConnectionError):
            answer([{"role": "user", "content": "Hello"}], 1)
            turn = answering(case, answer, case["clients"])
            turn.pid = server.pid
            return turn, None
        time.sleep(0.1)
    raise RuntimeError(f"{command[0]} stopped")


def nlpkit_server(case):
    flags = ["--precision", case["precision"], "--backend", case.get("backend", "torch")]
    flags += ["--device", case["device"], "--port"]
    return served(case, [sys.executable, "-m", "nlpkit", "serve", case["model"], *flags])


def llama_server(case):
    if not (program := shutil.which("llama-server")):
        raise FileNotFoundError("llama-server is not on the path")
    path = case["scratch"] / f"{case['type']}.gguf"
    if not path.exists():
        write_gguf(Path(case["model"]), path, case["type"])
    slots = case["clients"]
    flags = ["--threads", THREADS, "--parallel", slots, "--ctx-size", 512 * slots]
    flags += ["--n-gpu-layers", 99 * (case["device"] == "gpu"), *case.get("flags", ())]
    return served(case, [program, "--model", path, *flags, "--host", "127.0.0.1", "--port"])


def write_gguf(folder, path, kind):
    """A Llama with SmolLM2's tokenizer, with its matrices in BF16, F16 or Q8_0."""
    import gguf
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
    from safetensors.numpy import load_file

    config, writer = (
        json.loads((folder / "config.json").read_text()),
        gguf.GGUFWriter(path, "llama"),
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, added = tokenizer["model"]["vocab"], {own["content"] for own in tokenizer["added_tokens"]}
    tokens, types = sorted(ids, key=ids.get), (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([types[token in added] for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring features
            weight = (
                weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
            )
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.astype("f4"), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def transformers_chat(case):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device, _, dtype = torch_setting(case)
    model = AutoModelForCausalLM.from_pretrained(case["model"], dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(case["model"])

    @torch.inference_mode()
    def answer(messages, tokens):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        [ids] = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        ids = ids[inputs["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True), len(ids)

    return answering(case, answer), None
