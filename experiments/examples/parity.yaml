env: {name: "parity.py:Parity"}
