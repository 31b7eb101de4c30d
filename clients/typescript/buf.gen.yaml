version: v2
clean: true
inputs:
  - directory: ../../proto
    exclude_paths: [../../proto/perdure/v1/relay.proto] # Between replicas only.
  - directory: proto
plugins:
  - local: protoc-gen-es
    out: src/gen
    opt: [target=ts, import_extension=js]
