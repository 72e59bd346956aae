# The scoring image. Build it in an unpacked bundle's scoring_program/ folder, push it, and name it with --image.
# This file is untested: it has not been built.
FROM python:3.14-slim
COPY install.py rgbwfuse-*.whl /tmp/
RUN python /tmp/install.py /opt/scoring
ENV PYTHONPATH=/opt/scoring
