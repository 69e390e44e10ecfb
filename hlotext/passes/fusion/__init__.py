def fuse_loops(m,d): return False
def fuse_rows(m,d): return False
