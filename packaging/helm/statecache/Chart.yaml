apiVersion: v2
name: statecache
description: Runs statecached on each node, to keep what language models computed for prompts
type: application
version: 0.2.0
appVersion: 0.2.0
