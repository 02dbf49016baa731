name: minillm-kd
