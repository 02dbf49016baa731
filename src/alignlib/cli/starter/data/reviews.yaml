# A preset of your own: `data=reviews`. Each model-written row has a prompt, a warm reply and a sour one.
path: train.jsonl
eval_path: eval.jsonl
eval_limit: 16
