"""dnnlpy"""
