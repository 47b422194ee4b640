apiVersion: v2
name: shardline
description: Serves a Shardline topology as a KubeRay RayService
type: application
version: 0.1.0
appVersion: 0.1.0
