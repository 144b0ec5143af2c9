"""Local SGD: clients take steps on their own data, and only parameters are averaged."""
