apiVersion: v2
name: stillplane
description: A Crossplane core that does nothing once it has settled.
type: application
version: 0.1.0
appVersion: 0.1.0
