name: kto
