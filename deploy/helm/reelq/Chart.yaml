apiVersion: v2
name: reelq
description: A job queue that generates video with NVIDIA Cosmos 3
version: 0.1.0
kubeVersion: ">=1.25.0-0"
