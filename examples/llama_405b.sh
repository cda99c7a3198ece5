#!/usr/bin/env bash
# Llama-3.1-405B on 8 GPUs, with 36 GB used on each: NF4, LoRA r=16, ZeRO-2.
# docs/distributed.md has the plan, and says how it was tested.
# Arguments go on to finetune.py, as in: bash examples/llama_405b.sh --data chats.jsonl --steps 1000
set -euo pipefail
here=$(dirname "$0")
torchrun --nproc-per-node 8 "$here/finetune.py" --model meta-llama/Llama-3.1-405B --format nf4 --rank 16 \
  --sharding 8 --deepspeed "$here/zero2.json" --embedding-format dense --offload-checkpoints \
  --batch-size 1 --max-length 2048 --learning-rate 1e-4 --plain-chats "$@"
