path: google/flan-t5-xl
