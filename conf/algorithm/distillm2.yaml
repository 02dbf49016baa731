name: distillm2
