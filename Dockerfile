# One image for `docker run`, cluster.yaml and deployments/configs/rayservice.yaml. See docs/deploying.md.
#
# torch's wheel brings its own CUDA libraries, so the base needs none, and the host only a driver.
FROM python:3.11-slim-bookworm

# gcc, libc6-dev: the CPU kernels and Triton's launcher are compiled on the machine that runs them.
# openssh-client, rsync: Ray's cluster launcher. wget: KubeRay's readiness probe.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Where to find another build of torch: one for an older driver, or a far smaller one for CPUs alone.
ARG TORCH_INDEX_URL=""
ARG PIP_NO_CACHE_DIR=1

# No virtual environment, since the launcher's login shell resets PATH. boto3 lets a head on AWS start workers.
# Dependencies come first, so that a change of the code does not install them again.
WORKDIR /usr/src/specdec
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install ${TORCH_INDEX_URL:+--index-url="$TORCH_INDEX_URL"} "$(grep '^torch' requirements.txt)" \
    && pip install --requirement requirements.txt boto3
COPY LICENSE README.md ./
COPY specdec_core specdec_core
COPY deployments deployments
RUN pip install --no-deps .

# 1000 is the host's first user, who owns the files that the launcher mounts. Docker would make a missing mount point
# root's, so the folders for the models, the measured costs and Ray's token are made here.
RUN useradd --create-home --uid 1000 specdec
USER 1000
ENV HOME=/home/specdec
WORKDIR /home/specdec
RUN mkdir --parents .cache/huggingface .local/state/specdec .ray

EXPOSE 8000 9000
# This command does not start unless SPECDEC_API_KEY holds a key.
# No ENTRYPOINT: the launcher and KubeRay each start a shell.
CMD ["specdec", "serve", "--host", "0.0.0.0"]
