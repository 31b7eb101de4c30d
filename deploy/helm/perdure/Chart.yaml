apiVersion: v2
name: perdure
description: A daemon that hosts AI agents whose whole state is an append-only Postgres event log.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
