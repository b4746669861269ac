# Sourced like setup.sh: installs a CUDA build of torch into .venv-cuda, and builds the library and the simulator for it.
TORCH="${CUDA_TORCH:-torch==2.14.1}" VENV="${CUDA_VENV:-.venv-cuda}" PYTHON="${CUDA_PYTHON:-${PYTHON:-}}"
measured=(transformers==5.17.0 peft==0.21.0 trl==1.21.0)  # as in tests/fixtures/real_peaks.json
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh" test "${measured[@]}" bitsandbytes==0.51.0 diffusers==0.44.0 torchao==0.18.0
# Other libraries import DeepSpeed wherever they find it, so only its own tests are shown this folder.
pip install --quiet --disable-pip-version-check einops hjson msgpack ninja psutil py-cpuinfo pydantic
[ -d "$VENV/deepspeed" ] || pip install --quiet --disable-pip-version-check --no-deps --target "$VENV/deepspeed" deepspeed==0.20.4
inductor-mem build
inductor-mem predict --output "$VENV/card.imem" -m inductor_mem.simulator.real_card >/dev/null
