apiVersion: v2
name: despina
description: An inference server for Triton's model repositories and clients
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
