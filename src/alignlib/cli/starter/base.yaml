# yaml-language-server: $schema=alignlib.schema.json
# What the team's experiments have in common. They are sized for a laptop: change the model and the steps for real work.
model: distilgpt2
data: reviews # data/reviews.yaml
plugins: [losses.py]
train:
  batch_size: 8
  max_steps: 10
export:
  dtype: auto # the precision of training: on a GPU, files half the size of fp32's
