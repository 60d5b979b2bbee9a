"""Runs a speech model that `convkit run encoder_model.onnx decoder_model_merged.onnx --context N` converted."""

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.cpu_options import CpuOptions
from ai_edge_litert.options import Options

ENCODER = "encoder_model"  # the signature is named after the ONNX file


class Transcriber:
    def __init__(self, path, threads=1):
        self.model = CompiledModel.from_file(str(path), options=Options(cpu_options=CpuOptions(num_threads=threads)))
        self.inputs = {}
        for key in ENCODER, "cross_attention", "decode":
            names = self.model.get_input_tensor_details(key)
            self.inputs[key] = {name: self.model.create_input_buffer_by_name(key, name) for name in names}
        self.logits = self.model.create_output_buffer_by_name("decode", "logits")
        self.vocabulary = self.model.get_output_tensor_details("decode")["logits"]["shape"][-1]

    def run(self, key, buffers):
        """Writes each output into the buffer of its name, so that nothing is copied between signatures."""
        outputs = {name: buffers[name] for name in self.model.get_output_tensor_details(key)}
        self.model.run_by_name(key, self.inputs[key], outputs)

    def tokens(self, features, prompt, stop, most):
        """Decodes greedily, up to `most` tokens with the prompt's."""
        step, tokens = self.inputs["decode"], list(prompt)
        self.inputs[ENCODER]["input_features"].write(features)
        self.run(ENCODER, {"last_hidden_state": self.inputs["cross_attention"]["encoder_hidden_states"]})
        self.run("cross_attention", step)
        for position in range(most - 1):
            step["tokens"].write(np.array([tokens[position]], np.int32))
            step["input_pos"].write(np.array([position], np.int32))
            self.run("decode", step | {"logits": self.logits})  # the cache is updated in place
            if position == len(tokens) - 1:
                tokens.append(int(np.argmax(self.logits.read(self.vocabulary, np.float32))))
                if tokens[-1] == stop:
                    break
        return tokens[len(prompt) :]
