name: distillm
