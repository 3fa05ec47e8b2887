"""sentence-transformers' own int8 back ends, as its manual makes them. Each line read is one to run, or to score.

It runs in an environment of its own, since those back ends need older versions of transformers than autoq does.
"""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import onnxruntime
import sentence_transformers as st
from optimum.intel import OVQuantizationConfig


def back_ends(name: str, folder: Path, calibration: list[str], recipe: str) -> dict:
    if not (folder / "ready").exists():
        (onnx := st.SentenceTransformer(name, backend="onnx")).save(str(folder))
        st.export_dynamic_quantized_onnx_model(onnx, recipe, str(folder), file_suffix="int8")
        (folder / "texts").mkdir(exist_ok=True)
        (folder / "texts/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in calibration))
        data = {"dataset_name": str(folder / "texts"), "dataset_config_name": "default", "dataset_split": "train"}
        openvino = st.SentenceTransformer(name, backend="openvino")
        st.export_static_quantized_openvino_model(
            openvino, OVQuantizationConfig(), str(folder), column_name="text", **data
        )
        (folder / "ready").touch()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    threads = {"INFERENCE_NUM_THREADS": "2", "ENABLE_HYPER_THREADING": "YES"}
    settings = {
        "onnx": {"file_name": "onnx/model_int8.onnx", "session_options": options},
        "openvino": {"file_name": "openvino/openvino_model_qint8_quantized.xml", "ov_config": threads},
    }
    return {kind: st.SentenceTransformer(str(folder), backend=kind, model_kwargs=own) for kind, own in settings.items()}


if __name__ == "__main__":
    given = json.loads(input())
    with redirect_stdout(sys.stderr):
        models = back_ends(given["model"], Path(given["folder"]), given["calibration"], given["recipe"])
    for line in sys.stdin:
        kind, texts, wanted = json.loads(line)
        embeddings = models[kind].encode(texts, batch_size=32)
        print(json.dumps(embeddings.tolist() if wanted else None), flush=True)
