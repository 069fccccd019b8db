# duet-export for a host with an NVIDIA GPU.
#
# UNRUN: this recipe has never been built, and neither TensorRT nor ONNX Runtime has run our models
# on a GPU yet. Its default command tells whether it works on your machine.
#
# The host needs NVIDIA's driver 580 or newer, and the NVIDIA Container Toolkit. CUDA, cuDNN and
# TensorRT come from pip, so the image needs no CUDA toolkit. From the root of a clone:
#
#   docker build -f examples/container/Dockerfile -t duet-export .
#   docker run --rm --gpus all duet-export
#   docker run --rm --gpus all --user "$(id -u):$(id -g)" -v "$PWD:/models" duet-export \
#       tensorrt model.onnx
FROM python:3.12-slim

# Add "train" to train or to export checkpoints here. It brings PyTorch, which is several GB.
ARG EXTRAS=gpu,tensorrt

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY duet_core /source/duet_core
COPY duet_export /source/duet_export
RUN pip install --no-cache-dir -c /source/constraints.txt "/source[${EXTRAS}]" && rm -r /source

# The Container Toolkit then mounts the driver's CUDA library and nvidia-smi.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER nobody
WORKDIR /models
ENTRYPOINT ["duet-export"]
CMD ["doctor", "--device", "cuda"]
