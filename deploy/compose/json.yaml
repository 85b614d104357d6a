# Makes compose.yaml write JSON, with no registry.
services:
  registry: !reset null
  walferry:
    depends_on:
      registry: !reset null
    volumes:
      - ./walferry-json.yaml:/etc/walferry/walferry.yaml:ro
