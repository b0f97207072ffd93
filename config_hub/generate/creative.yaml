# litcache generate --config config_hub/generate/creative.yaml --prompt "..."
temperature: 0.8
min_p: 0.05
repetition_penalty: 1.1
max_new_tokens: 512
