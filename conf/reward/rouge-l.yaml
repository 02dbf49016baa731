name: rouge-l
