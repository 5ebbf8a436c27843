"""Every use of another library's private names, in one module for each library.

A name is read when it is needed and has a fallback, so a rename upstream costs at most one
feature, with a message.
"""
