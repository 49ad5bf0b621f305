# Add this file after compose.yaml to give both services the GPUs.
services:
  build: &gpus
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
  serve: *gpus
