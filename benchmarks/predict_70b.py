"""A Llama-style model of 70B parameters under FSDP2, compiled by block. It is meant to be predicted:

/usr/bin/time -v inductor-mem predict --ranks 64 benchmarks/predict_70b.py
"""

import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
config = transformers.LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256, use_cache=False)
model = transformers.LlamaForCausalLM(config)
model.gradient_checkpointing_enable()
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for layer in model.model.layers:
    layer.compile()
    fully_shard(layer, mp_policy=policy)
fully_shard(model, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(10_000):
    tokens = torch.randint(config.vocab_size, (1, 4096)).cuda()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}", flush=True)
