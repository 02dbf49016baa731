name: ipo
