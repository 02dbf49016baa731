name: kd
